"""Every way to change a store. Each goes through `transaction`."""
