"""Settings, layer builders and gradient code that several methods use."""
