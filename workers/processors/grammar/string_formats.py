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

# What a string must also match. llguidance's own dates give every February 29 days.
FORMAT_PATTERNS = {
    "date": _REAL_DAY,
    "date-time": _REAL_DAY,
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(0|[1-9][0-9]*)(#|{_POINTER})$",
    "uri-template": rf"^({_LITERAL}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*$",
}
