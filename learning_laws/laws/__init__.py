"""From an action to its law: the equations, their terms and their normal form."""
