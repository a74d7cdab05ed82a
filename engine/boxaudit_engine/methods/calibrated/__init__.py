"""The default method: trees that learn, from errors planted in the dataset itself, what its errors look like."""
