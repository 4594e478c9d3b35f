"""The steps of a reconcile, which act on what the policies decide."""
