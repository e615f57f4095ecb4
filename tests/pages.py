"""Reading a report's HTML as a browser would."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """`tags` has every (tag, attributes), `text` all text, and `rows` each table row's texts."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.rows, self._in_row = [], "", [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
            self._in_row = True

    def handle_endtag(self, tag):
        self._in_row &= tag != "tr"

    def handle_data(self, data):
        self.text += data
        if self._in_row and data.strip():
            self.rows[-1].append(data.strip())

    def all(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]


def page_of(folder, name="report.html"):
    return Page((folder / name).read_text(encoding="utf-8"))
