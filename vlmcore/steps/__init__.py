"""What recipes are made of: the kinds of step, and the parts that several recipes share."""
