"""Tables, as they are printed."""

from recipnorm.page.tables import to_csv, to_latex, to_markdown

FORMATS = {"markdown": to_markdown, "csv": to_csv, "latex": to_latex}
