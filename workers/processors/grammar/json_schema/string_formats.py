"""The string formats of JSON Schema that are enforced. Any other `format` is an annotation."""

# Those that llguidance implements.
NATIVE_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_REAL_DAY = f"^([0-9]{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|({_LEAP_YEAR})-02-29)"
_POINTER = "(/([^/~]|~[01])*)*"
_ENCODED = "%[0-9A-Fa-f]{2}"
_NAME_CHAR = f"([A-Za-z0-9_]|{_ENCODED})"
_VARIABLE = rf"{_NAME_CHAR}(\.?{_NAME_CHAR})*(:[1-9][0-9]{{0,3}}|\*)?"
_LITERAL = rf"[!#$&(-;=?-\[\]_a-z~\u00A0-\uD7FF]|{_ENCODED}"
_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_MONTH_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_MONTH_DAY})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
# pydantic's names for a UUID of one version.
_VERSIONED_UUIDS = {
    f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for version in (1, 3, 4, 5, 6, 7, 8)
}

# What a string must also match. llguidance's own dates give every February 29 days.
FORMAT_PATTERNS = {
    "date": _REAL_DAY,
    "date-time": _REAL_DAY,
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(0|[1-9][0-9]*)(#|{_POINTER})$",
    "uri-template": rf"^({_LITERAL}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*$",
    **_VERSIONED_UUIDS,
}
# The formats that an object's keys can have, each as one pattern.
KEY_FORMATS = {
    **FORMAT_PATTERNS,
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "ipv4": rf"^({_OCTET}\.){{3}}{_OCTET}$",
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
}

_NO_EMPTY_PART = r"^([^.]+\.)*[^.]+$"
_SECONDS = r"\d+([.,]\d+)?S"
_CLOCK = rf"T(\d+H(\d+M)?({_SECONDS})?|\d+M({_SECONDS})?|{_SECONDS})"
_EMAILS = [
    rf"([{letters}0-9_'+\-\.]*)[{letters}0-9_+-]@([{letters}0-9][{letters}0-9\-]*\.)+[{letters}]{{2,}}$"
    for letters in ("A-Za-z", "a-zA-Z")
]
_HOSTNAME = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$"

# Patterns with look-ahead that zod and pydantic emit for their own types, and patterns that together say the same.
KNOWN_LOOK_AHEADS = {
    **{rf"^(?!\.)(?!.*\.\.){email}": (f"^{email}", _NO_EMPTY_PART) for email in _EMAILS},
    rf"^(?=.{{1,253}}\.?$){_HOSTNAME}": (f"^{_HOSTNAME}", r"^.{1,253}\.?$"),
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        rf"^P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK})$",
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": (r"^[+-]?(\d+\.?\d*|\.\d+)$",),
}
