"""Code that knows nothing of models: errors, durable writes, secrets, the hub, child processes and hardware."""
