"""The hardened copy: the user's model, trained further against small perturbations."""
