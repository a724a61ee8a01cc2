"""Why a network trains, and how well it did: gradient flow, reports and plots."""
