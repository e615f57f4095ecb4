"""The G-NAS paper's baselines that change a ResNet's early norms, for ``MODEL.RESNETS.VARIANT``."""
