"""The work that a search hands out: building, running and breeding, each as a protocol with a local form."""
