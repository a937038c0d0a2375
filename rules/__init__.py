"""The rules: their catalogue, the passes that judge a program, policies, findings and sheets."""
