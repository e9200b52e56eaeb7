"""The readable definition of every operation, in eager float32 torch. Other backends are tested against it."""
