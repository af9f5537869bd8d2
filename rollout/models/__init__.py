"""The client of model servers: providers, requests and retries, load limits and token budgets."""
