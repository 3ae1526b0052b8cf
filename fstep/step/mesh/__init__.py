"""What a step does differently when it has a mesh."""
