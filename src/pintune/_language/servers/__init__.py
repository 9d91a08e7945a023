"""Language models behind an HTTP server: any with OpenAI's API, and llama.cpp on a file."""
