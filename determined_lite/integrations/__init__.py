"""Callbacks for other libraries' trainers. Import `integrations.lightning` or `integrations.transformers`."""
