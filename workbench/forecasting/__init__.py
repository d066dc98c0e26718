"""A cost model of the engine: what a step would send, take and hold on other hardware."""
