"""Adapting an image classifier from labelled source domains to an unlabelled target."""
