"""A deterministic fault simulation: the real core, store, scheduler and worker manager, on simulated machines."""
