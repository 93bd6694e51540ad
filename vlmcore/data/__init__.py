"""From users' files to rows, from rows to tokens, and from tokens to steps and packs."""
