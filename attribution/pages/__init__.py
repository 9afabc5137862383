"""The templates of an attribution's page and a study's."""
