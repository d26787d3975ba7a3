"""The kernels behind `pytile.ops`, in pytile's language alone. They are written to be read and copied."""
