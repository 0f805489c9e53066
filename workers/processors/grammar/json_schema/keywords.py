"""The keywords of JSON Schema that constrain an instance. Any other is an annotation."""

# Those that say which schema applies where. Those that can fail come last, so that the others do not take the blame.
APPLICATORS = (
    *("allOf", "anyOf", "properties", "additionalProperties", "prefixItems", "items", "additionalItems"),
    *("$ref", "patternProperties"),
)
# Those that are enforced for some or all of their values, the most telling first.
ASSERTIONS = (
    *("type", "const", "enum", "required", "oneOf", "propertyNames", "not", "format", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
DRAFT_3 = ("divisibleBy", "disallow", "extends")
NEVER_ENFORCED = (
    *("if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
CONSTRAINING = frozenset((*APPLICATORS, *ASSERTIONS, *DRAFT_3, *NEVER_ENFORCED))
