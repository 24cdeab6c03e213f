"""The paper's leave-one-out criterion, and the search for its minimum."""
