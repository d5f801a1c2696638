"""What stands between a raw table and FDDL: screening, scaling, lifting, and the validation that chooses them."""
