"""Files, text, images, sounds and seeds to a program's inputs."""
