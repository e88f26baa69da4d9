"""The page at `GET /`, on which to try the model."""

import base64
import hashlib
from pathlib import Path

_FOLDER = Path(__file__).parent


def render_page() -> tuple[str, str]:
    """Return the HTML, and a Content-Security-Policy under which it runs only its own script and loads nothing."""
    html = (_FOLDER / "index.html").read_text(encoding="utf-8")
    script = (_FOLDER / "script.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
    )
    return html.replace("<script></script>", f"<script>{script}</script>"), policy
