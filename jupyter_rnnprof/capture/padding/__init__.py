"""Works out the real lengths of a batch from whatever evidence a call offers."""
