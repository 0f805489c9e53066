"""GBNF and Lark as their users write them, translated to the dialect of Lark that llguidance reads."""
