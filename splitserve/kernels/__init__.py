"""The model's arithmetic behind one interface, with a plain-torch and a native CPU backend."""
