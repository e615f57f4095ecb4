"""What every report is made of: one look for pages and charts, and tables in four formats.

`import recipnorm` does not load this, and `tables` and `palette` need no matplotlib or Jinja2.
"""
