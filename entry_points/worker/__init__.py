"""One process a GPU: the user's script, and the hooks that fit libraries to the job."""
