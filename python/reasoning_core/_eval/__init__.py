"""Problems with known answers: reading them, and measuring a strategy on them."""
