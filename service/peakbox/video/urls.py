"""Validation, redaction and fingerprinting of camera URLs, which may contain credentials."""

import hashlib
import re
import secrets
from urllib.parse import urlsplit

from peakbox.errors import BadParameter

_SCHEMES = ("rtsp", "rtsps", "http", "https")
_NON_SECRET_KEYS = ("camera", "channel", "stream", "subtype", "action", "resolution", "fps")
# Any other word in a path may be an access key, which no pattern can tell from a stream's name.
_NON_SECRET_WORDS = frozenset(
    """action amp asf av avc axis bin cam camera cgi ch channel channels default ext fps h hd hevc
    high image isapi jpeg jpg live low main media medium mjpeg mjpg mp mpeg onvif picture preview
    profile realmonitor resolution rtsp sd sdp smp snapshot stream streaming sub subtype track ts
    unicast user video videostream x""".split()  # noqa: SIM905
)
_MAX_NON_SECRET_DIGITS = 5  # as in h264Preview_01_main
# A password ends at an &, or at the next key of a path such as user=admin_password=a_channel=1.
_PASSWORD_PATTERN = re.compile(r"(pas[a-z]*|pwd?)=.*?(?=&|_[a-z]+=|$)", re.IGNORECASE)


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", text) is not None


def is_webcam(text: str) -> bool:
    """Return whether `text` is the path of a Video4Linux device."""
    return re.fullmatch(r"/dev/(video\d+|v4l/by-(id|path)/[^/]+)", text) is not None


def is_camera(text: str) -> bool:
    return is_url(text) or is_webcam(text)


def redact_url(url: str) -> str:
    """Remove everything from `url` that may be a credential, in its userinfo, path or query."""
    if not is_url(url):
        return url
    scheme, _, rest = url.partition("://")
    userinfo, _, location = rest.rpartition("@")
    is_past_host = "/" in userinfo or "?" in userinfo
    if is_past_host and "=" in userinfo:  # the @ may be inside a secret value
        return f"{scheme}://***"

    address, separator, query = location.partition("#")[0].partition("?")
    # A value in the path, as in /user=admin_password=a/b, may contain slashes.
    address, equals, _ = address.partition("=")
    host, *segments = address.split("/")
    address = "/".join([host, *map(_redact_text, segments)])
    if equals:
        return f"{scheme}://{address}=***"
    return f"{scheme}://{address}{separator}" + "&".join(map(_redact_parameter, query.split("&")))


def _redact_text(text: str) -> str:
    """Return `text` if it consists of standard words and short numbers, and otherwise ***."""
    words = re.findall(r"[^\d_.-]+", text.lower())
    has_few_digits = sum(map(str.isdigit, text)) <= _MAX_NON_SECRET_DIGITS
    return text if has_few_digits and _NON_SECRET_WORDS.issuperset(words) else "***"


def _redact_parameter(parameter: str) -> str:
    key, _, value = parameter.partition("=")
    if not value.strip("="):  # a bare key, possibly with base64 padding
        return _redact_text(parameter)
    if key.lower() == "resolution" and re.fullmatch(r"\d{1,4}x\d{1,4}", value):
        return parameter
    return f"{key}={_redact_text(value) if key.lower() in _NON_SECRET_KEYS else '***'}"


def create_fingerprint(url: str) -> str:
    """Return a salted digest that distinguishes URLs with the same redacted form."""
    return _compute_fingerprint(url, salt=secrets.token_hex(16))


def matches_fingerprint(url: str, fingerprint: str) -> bool:
    salt = fingerprint.partition(":")[0]
    return _compute_fingerprint(url, salt) == fingerprint


def _compute_fingerprint(url: str, salt: str) -> str:
    """Hash `url` without its password, which may change.

    The hash is scrypt because other values in the URL may be secret.
    """
    parts = urlsplit(url)
    location = _PASSWORD_PATTERN.sub("", f"{parts.hostname}:{parts.port}{parts.path}?{parts.query}")
    digest = hashlib.scrypt(
        ascii(location).encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=4
    )
    return f"{salt}:{digest.hex()}"


def has_valid_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        (parts.hostname or "").encode("idna")  # as the resolver does
        # An @ in the path is the end of a password that holds a slash.
        return bool(parts.hostname) and parts.port != 0 and "@" not in parts.path + parts.fragment
    except ValueError:
        return False


def validate_camera_url(url: str) -> str:
    """Validate the scheme, host and port, and return `url` with a lowercase scheme."""
    if is_webcam(url):
        return url
    if not is_url(url):
        raise BadParameter("Invalid camera: expected a URL, or a device such as /dev/video0.")
    scheme, _, rest = url.partition("://")
    if scheme.lower() not in _SCHEMES:
        raise BadParameter(
            f"Unsupported scheme in camera URL {redact_url(url)}: expected rtsp, rtsps, "
            "http or https."
        )
    if not has_valid_address(url):
        raise BadParameter(
            "Invalid host or port in the camera URL. In a password, percent-encode / as %2F, "
            "? as %3F, # as %23 and @ as %40."
        )
    return f"{scheme.lower()}://{rest}"
