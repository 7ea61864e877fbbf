"""The GBN-HMM paper's applications, as features for any data."""
