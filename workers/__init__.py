"""One engine, with no network: schedule, draft, score, verify, commit."""
