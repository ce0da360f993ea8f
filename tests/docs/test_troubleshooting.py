import ast
import re

from tests.docs.pages import PACKAGE, PAGES, spans


def texts_in(node):
    """Yield the string literals under an AST node, without docstrings and f-string fields."""
    if isinstance(node, ast.JoinedStr):
        yield "{}".join(part.value for part in node.values if isinstance(part, ast.Constant))
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def test_each_quoted_message_is_in_the_source():
    texts = "\n".join(
        text for path in PACKAGE.rglob("*.py") for text in texts_in(ast.parse(path.read_text()))
    )
    page = PAGES["troubleshooting.md"]
    tables = [rows for rows in map(page.rows, page.sections) if rows and rows[0][0] == "Message"]
    quotes = [spans(row[0])[0] for rows in tables for row in rows[1:]]
    assert quotes
    assert [
        quote for quote in quotes if not re.search(".*".join(map(re.escape, quote.split("…"))), texts)
    ] == []
