"""The CPU route: what Inductor generates is recorded once, and replayed without Python."""
