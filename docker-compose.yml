# PostgreSQL, the migration and a worker for the demo shop: docker compose up --build
x-pgtasks: &pgtasks
  build: .
  environment:
    PGTASKS_DATABASE_URL: postgresql://shop:${POSTGRES_PASSWORD:-shop}@postgres/shop

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-shop}
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    volumes:
      - data:/var/lib/postgresql
    healthcheck:
      # Over TCP, which the image's temporary set-up server does not listen on.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=shop]
      interval: 1s
      retries: 60

  migrate:
    <<: *pgtasks
    command: [migrate]
    depends_on:
      postgres:
        condition: service_healthy

  worker:
    <<: *pgtasks
    command: [worker, --app, "pgtasks.demo.shop:app"]
    init: true
    restart: unless-stopped
    stop_grace_period: 30s # longer than the worker's shutdown timeout
    depends_on:
      migrate:
        condition: service_completed_successfully

volumes:
  data:
