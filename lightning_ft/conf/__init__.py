"""Hydra config groups. An app selects them after adding `hydra.searchpath: [pkg://lightning_ft.conf]`."""
