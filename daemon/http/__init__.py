"""`tokend http`: a client of the background daemons that speaks OpenAI's, Anthropic's and llama.cpp's HTTP APIs."""
