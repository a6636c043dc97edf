"""Fine-tuning records: conversations and completions, as token ids with loss masks."""
