"""The words of string fields: their postings, and BM25."""
