"""Messages about jobs, by mail, chat or webhook, to destinations that the administrator allows."""
