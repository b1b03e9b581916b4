"""Passwords and query strings of URLs, which are used to connect and are never shown or stored.

This is here, and not in `util`, because `models` imports nothing else of the project.
"""

import re

# A web server's token is often given as the user's name. Elsewhere that name is part of the address.
_WEB_LOGIN = re.compile(r"(https?://)[^\s/?]*@", re.IGNORECASE)
# A password may hold a slash, as a bucket's key does, unless what follows the colon is a port.
_PASSWORD = re.compile(r"(://[^\s/:?\[]*):(?!:|\d+[/?])(?:[^\s/]*|\S*?)@")
# HTTP clients report a failure as "url: /path?query". A closing quote or a sentence's punctuation stays.
_QUERY = re.compile(r"""((?:\w://|url: /)[^\s?"]*)\?\S*?(?=["<>#]|[')\]},.:;]*\s|[')\]]*$)""")


def without_secrets(text: str) -> str:
    """`text`, with no password or query string in any of its URLs. A `#fragment` stays."""
    for pattern, kept in ((_PASSWORD, r"\1@"), (_WEB_LOGIN, r"\1"), (_QUERY, r"\1")):
        text = pattern.sub(kept, text)
    return text
