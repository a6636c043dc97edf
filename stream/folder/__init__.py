"""Output folders: numbered parts under a manifest, written so that a run can be killed and resumed."""
