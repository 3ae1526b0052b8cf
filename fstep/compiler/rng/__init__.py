"""Random draws as pure operations, which give the numbers that torch's generators would."""
