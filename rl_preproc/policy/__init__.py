"""`Policy`: loading one, and using it live. No cluster."""
