"""The public functions, one module each: typed options in, a typed result out."""
