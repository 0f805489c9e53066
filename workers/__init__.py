"""One engine, with no network. The modules at this level are the contracts, which every package may import."""
