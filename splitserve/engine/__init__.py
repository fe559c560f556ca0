"""One engine for both roles: a step advances sequences' computed tokens toward their known ones."""
