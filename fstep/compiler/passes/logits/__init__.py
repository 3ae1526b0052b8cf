"""Running a vocabulary projection and its cross-entropy by chunks of rows."""
